fabricd_config: fabricd.toml.j2
fabricd_key_step: add
fabricd_group: fabric
fabricd_python: python3
fabricd_pip_args: ""
fabricd_rdma_core: ""
fabricd_units: "{{ role_path }}/../../../../systemd"
fabricd_manage_service: true
