fabricd_loaded_file: /opt/nodefabric-releases/loaded
fabricd_installed: >-
  release {{ fabricd_release }},
  files {{ [fabricd_config_copy.checksum | default(''), fabricd_key_copy.checksum | default('')] | join | hash('sha256') }}
