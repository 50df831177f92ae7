argument_specs:
  main:
    short_description: Install fabricd, or upgrade it while its jobs run
    options:
      fabricd_wheel:
        description: The wheel, on the controller. It must be built for the nodes' Python.
        type: path
        required: true
      fabricd_key:
        description: The cluster key from `fabricctl keygen`, on the controller. It may be in a vault.
          If a node has another, the role adds this one, and site.yml then prefers it and removes the other.
        type: path
        required: true
      fabricd_config:
        description: The config of every node, as a template. The default lists a group as peers.
          To change keys, it must say `key_file =` and the variable fabricd_key_files, as JSON.
        type: str
      fabricd_group:
        description: The inventory group that the default config lists.
        type: str
      fabricd_python:
        description: Python 3.11 or later on the nodes, with its venv module.
        type: str
      fabricd_pip_args:
        description: More arguments for pip, such as `--no-index --find-links DIR`.
        type: str
      fabricd_rdma_core:
        description: rdma-core's source, as a URL or a path on the nodes, to build pyverbs from.
          It is for nodes whose distribution has no pyverbs for fabricd_python.
        type: str
      fabricd_units:
        description: The folder of the systemd units, on the controller.
        type: str
      fabricd_manage_service:
        description: False where systemd is not running, as in an image that is being built.
        type: bool
