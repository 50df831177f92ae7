- name: Install the release
  ansible.builtin.import_tasks: release.yml

- name: Make the daemon's group
  ansible.builtin.group:
    name: fabricd
    system: true

- name: Make the daemon's user
  ansible.builtin.user:
    name: fabricd
    group: fabricd
    system: true
    home: /
    create_home: false
    shell: /usr/sbin/nologin

- name: Make the config's folder
  ansible.builtin.file:
    path: /etc/fabricd
    state: directory
    mode: "0755"

- name: Install the keys and the config
  ansible.builtin.import_tasks: configure.yml

- name: Note whether a change of key is under way
  ansible.builtin.group_by:
    key: fabricd_{{ 'changing' if fabricd_key_files | length > 1 else 'keeping' }}_key
  changed_when: false

- name: Switch to the release
  ansible.builtin.file:
    path: /opt/nodefabric
    src: "{{ fabricd_release }}"
    state: link
    follow: false

# That no file has changed proves nothing: the last run may have changed them, and then been refused.
- name: Compare all that with what the daemon has loaded
  ansible.builtin.copy:
    content: "{{ fabricd_installed }}"
    dest: "{{ fabricd_loaded_file }}"
  check_mode: true
  diff: false
  register: fabricd_loaded
  changed_when: fabricd_loaded is changed or fabricd_key_copy is changed or fabricd_config_copy is changed
  when: fabricd_manage_service | bool
  notify: [Reread the units, Restart fabricd in place]

- name: Put fabricctl on the path
  ansible.builtin.file:
    path: /usr/local/bin/fabricctl
    src: /opt/nodefabric/bin/fabricctl
    state: link
    follow: false

- name: Install the units
  ansible.builtin.copy:
    src: "{{ fabricd_units }}/{{ item }}"
    dest: /etc/systemd/system/
    mode: "0644"
  loop: [fabricd.service, fabricd.socket]
  notify: Reread the units

# Before the start, so that a first install starts the daemon once.
- name: Apply what has changed
  ansible.builtin.meta: flush_handlers

- name: Run the daemon, now and at boot
  ansible.builtin.systemd:
    name: fabricd.service
    enabled: true
    state: started
  when: fabricd_manage_service | bool

- name: Note what it has loaded
  ansible.builtin.import_tasks: loaded.yml
