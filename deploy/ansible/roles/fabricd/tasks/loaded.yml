# Reached only once the daemon has taken the files. Until then, every run asks it to again.
- name: Note what the daemon has loaded
  ansible.builtin.copy:
    content: "{{ fabricd_installed }}"
    dest: "{{ fabricd_loaded_file }}"
    mode: "0600"
  diff: false
  when: fabricd_manage_service | bool
