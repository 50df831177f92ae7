- name: Reread the units
  ansible.builtin.systemd:
    daemon_reload: true
  when: fabricd_manage_service | bool

- name: Restart fabricd in place
  ansible.builtin.systemd:
    name: fabricd.service
    state: reloaded
  when: fabricd_manage_service | bool
