# The keys and the config. A key that differs from fabricd_key is replaced in three steps, and every node
# must finish one before any begins the next. Each can be run again.
#
#   fabricd_key_step   key    key.new   key.old
#   add                old    new
#   prefer             new              old
#   remove             new
- name: Find the keys
  ansible.builtin.find:
    paths: /etc/fabricd
    patterns: [key, key.new, key.old]
  register: fabricd_found

- name: Compare the key
  ansible.builtin.copy:
    src: "{{ fabricd_key }}"
    dest: /etc/fabricd/key
  check_mode: true
  diff: false
  register: fabricd_compared

- name: Choose the keys for this step
  vars:
    present: "{{ fabricd_found.files | map(attribute='path') | list }}"
    replacing: "{{ '/etc/fabricd/key' in present and fabricd_compared is changed }}"
    adding: "{{ replacing | bool and fabricd_key_step == 'add' }}"
    retiring: "{{ replacing | bool and not adding | bool }}"
    keeping: "{{ fabricd_key_step != 'remove' and '/etc/fabricd/key.old' in present }}"
  ansible.builtin.set_fact:
    fabricd_keys_present: "{{ present }}"
    fabricd_key_adding: "{{ adding | bool }}"
    fabricd_key_retiring: "{{ retiring | bool }}"
    fabricd_key_files: >-
      {{ ['/etc/fabricd/key']
         + (['/etc/fabricd/key.new'] if adding | bool else [])
         + (['/etc/fabricd/key.old'] if retiring | bool or keeping | bool else []) }}

- name: Keep the old key
  ansible.builtin.copy:
    src: /etc/fabricd/key
    remote_src: true
    dest: /etc/fabricd/key.old
    owner: root
    group: fabricd
    mode: "0640"
  diff: false
  when: fabricd_key_retiring | bool

- name: Install the key
  ansible.builtin.copy:
    src: "{{ fabricd_key }}"
    dest: /etc/fabricd/key{{ '.new' if fabricd_key_adding | bool else '' }}
    owner: root
    group: fabricd
    mode: "0640"
  diff: false
  register: fabricd_key_copy

- name: Install the config
  ansible.builtin.template:
    src: "{{ fabricd_config }}"
    dest: /etc/fabricd/fabricd.toml
    mode: "0644"
    validate: "{{ fabricd_release }}/bin/fabricctl config check %s"
  register: fabricd_config_copy
