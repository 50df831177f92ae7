# ansible-playbook -i INVENTORY deploy/ansible/site.yml -e fabricd_wheel=WHEEL -e fabricd_key=KEY
- name: Install or upgrade nodefabric
  hosts: fabric
  become: true
  gather_facts: false
  # One node first, so that a refused release or config goes no further.
  serial: [1, 100%]
  any_errors_fatal: true
  roles:
    - fabricd
