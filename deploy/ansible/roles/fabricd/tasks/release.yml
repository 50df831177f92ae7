# Each wheel gets an environment of its own, so no file changes under a running daemon or job.
- name: Identify the wheel
  ansible.builtin.stat:
    path: "{{ fabricd_wheel }}"
    follow: true
  delegate_to: localhost
  become: false
  register: fabricd_wheel_file
  failed_when: not fabricd_wheel_file.stat.exists

- name: Name the release
  ansible.builtin.set_fact:
    fabricd_release: /opt/nodefabric-releases/{{ fabricd_wheel_file.stat.checksum[:12] }}

- name: Copy the wheel
  ansible.builtin.copy:
    src: "{{ fabricd_wheel }}"
    dest: "{{ fabricd_release }}/"
    mode: "0644"
    directory_mode: "0755"

# The system's packages are visible for the sake of its pyverbs. The umask lets every user run the result.
- name: Install the wheel
  ansible.builtin.shell:
    cmd: >-
      umask 022 &&
      {{ fabricd_python | quote }} -m venv --system-site-packages . &&
      bin/pip install {{ fabricd_pip_args }} {{ fabricd_wheel | basename | quote }} &&
      touch installed
    chdir: "{{ fabricd_release }}"
    creates: "{{ fabricd_release }}/installed"

- name: Build pyverbs
  ansible.builtin.command:
    argv: ["{{ fabricd_release }}/bin/fabricctl", build-pyverbs, "{{ fabricd_rdma_core }}"]
    creates: "{{ fabricd_release }}/lib/python3*/site-packages/pyverbs"
  when: fabricd_rdma_core | length > 0
  notify: Restart fabricd in place
