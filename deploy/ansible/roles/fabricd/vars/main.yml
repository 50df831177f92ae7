fabricd_loaded_file: /opt/nodefabric-releases/loaded
fabricd_installed: >-
  release {{ fabricd_release }}, rdma-core {{ fabricd_rdma_core }},
  files {{ [fabricd_config_copy.checksum | default(''), fabricd_key_copy.checksum | default('')] | join | hash('sha256') }}
