# Prometheus alert rules, for a scrape job named fabricd. docs/reference/monitoring.md explains each.
groups:
  - name: fabricd
    rules:
      - alert: FabricDaemonDown
        expr: up{job="fabricd"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: fabricd on {{ $labels.instance }} does not answer
      - alert: FabricPeerDown
        expr: fabricd_peer_up == 0 and fabricd_peer_listed == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no link to {{ $labels.peer }}"
      - alert: FabricRailDown
        expr: fabricd_rail_up == 0 and fabricd_rail_drained == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: rail {{ $labels.rail }} of {{ $labels.instance }} is down
      - alert: FabricLinkDown
        expr: >-
          count by (instance, rail) (
            (fabricd_link_up == 0 and fabricd_link_drained == 0)
            and on (instance, peer) fabricd_peer_up == 1
            and on (instance, rail) fabricd_rail_up == 1
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} link(s) of {{ $labels.instance }} on rail {{ $labels.rail }} are down"
      - alert: FabricLinkFlapping
        expr: max by (instance, rail) (increase(fabricd_link_losses_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: a link of {{ $labels.instance }} on rail {{ $labels.rail }} keeps failing
      - alert: FabricNetworkProblem
        expr: fabricd_network_problems > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a fault in its routes, MTUs or names"
      - alert: FabricRailLeftDrained
        expr: fabricd_rail_drained == 1
        for: 12h
        labels: {severity: info}
        annotations:
          summary: rail {{ $labels.rail }} of {{ $labels.instance }} is still drained
      - alert: FabricStrangers
        expr: rate(fabricd_rail_strays_total[5m]) > 0.1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: rail {{ $labels.rail }} of {{ $labels.instance }} keeps turning callers away
      - alert: FabricAuthenticationFailures
        expr: increase(fabricd_rail_auth_failures_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: rail {{ $labels.rail }} of {{ $labels.instance }} gets traffic that fails authentication
      - alert: FabricUserMemory
        expr: fabricd_user_memory_max_bytes / fabricd_user_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: a user on {{ $labels.instance }} is near memory_per_user
      - alert: FabricDescriptors
        expr: process_open_fds{job="fabricd"} / process_max_fds > 0.4
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: fabricd on {{ $labels.instance }} is running short of descriptors
      - alert: FabricVersionSkew
        expr: count(count by (version) (fabricd_info)) > 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: the nodes run {{ $value }} different releases
