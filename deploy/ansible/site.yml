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

# A new key has now been added on every node. These plays have no hosts unless one was.
- name: Prefer the new key
  hosts: fabricd_changing_key
  become: true
  gather_facts: false
  serial: 1
  any_errors_fatal: true
  tasks:
    - name: Take the step
      ansible.builtin.import_role:
        name: fabricd
        tasks_from: key_step
      vars:
        fabricd_key_step: prefer

- name: Remove the old key
  hosts: fabricd_changing_key
  become: true
  gather_facts: false
  serial: 1
  any_errors_fatal: true
  tasks:
    - name: Take the step
      ansible.builtin.import_role:
        name: fabricd
        tasks_from: key_step
      vars:
        fabricd_key_step: remove
