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

- name: Install the key
  ansible.builtin.copy:
    src: "{{ fabricd_key }}"
    dest: /etc/fabricd/key
    owner: root
    group: fabricd
    mode: "0640"
  diff: false
  notify: Restart fabricd in place

- name: Install the config
  ansible.builtin.template:
    src: "{{ fabricd_config }}"
    dest: /etc/fabricd/fabricd.toml
    mode: "0644"
    validate: "{{ fabricd_release }}/bin/fabricctl config check %s"
  notify: Restart fabricd in place

- name: Switch to the release
  ansible.builtin.file:
    path: /opt/nodefabric
    src: "{{ fabricd_release }}"
    state: link
    follow: false
  notify: Restart fabricd in place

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
