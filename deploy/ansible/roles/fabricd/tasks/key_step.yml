# A later step of a change of key, on a node where the role has just run.
- name: Install the keys and the config
  ansible.builtin.import_tasks: configure.yml

# Whether or not a file has changed: the last run may have ended in a refusal.
- name: Restart fabricd in place, unless that would cut it off
  ansible.builtin.command: /opt/nodefabric/bin/fabricctl restart --socket /run/fabricd/fabricd.sock
  when: fabricd_manage_service | bool

- name: Note what it has loaded
  ansible.builtin.import_tasks: loaded.yml

- name: Delete the keys that are no longer listed
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: "{{ fabricd_keys_present | difference(fabricd_key_files) }}"
