# For `promtool test rules`. Node "well" is healthy but for planned work, and "ill" has every fault.
rule_files: [../../deploy/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="fabricd", instance="well"}', values: 1x1500}
      - {series: 'fabricd_info{instance="well", version="1"}', values: 1x1500}
      - {series: 'fabricd_peer_up{instance="well", peer="left"}', values: 0x1500}
      - {series: 'fabricd_peer_listed{instance="well", peer="left"}', values: 0x1500}
      - {series: 'fabricd_rail_up{instance="well", rail="r0"}', values: 0x600}
      - {series: 'fabricd_rail_drained{instance="well", rail="r0"}', values: 1x600}
      - {series: 'fabricd_link_losses_total{instance="well", rail="r1"}', values: 0x1490 2x10}

      - {series: 'up{job="fabricd", instance="ill"}', values: 0x1500}
      - {series: 'fabricd_info{instance="ill", version="2"}', values: 1x1500}
      - {series: 'fabricd_network_problems{instance="ill"}', values: 1x1500}
      - {series: 'fabricd_peer_up{instance="ill", peer="b"}', values: 0x1500}
      - {series: 'fabricd_peer_listed{instance="ill", peer="b"}', values: 1x1500}
      - {series: 'fabricd_peer_up{instance="ill", peer="c"}', values: 1x1500}
      - {series: 'fabricd_rail_up{instance="ill", rail="r0"}', values: 0x1500}
      - {series: 'fabricd_rail_drained{instance="ill", rail="r0"}', values: 0x1500}
      - {series: 'fabricd_rail_up{instance="ill", rail="r1"}', values: 1x1500}
      - {series: 'fabricd_rail_drained{instance="ill", rail="r2"}', values: 1x1500}
      - {series: 'fabricd_link_up{instance="ill", peer="c", rail="r1"}', values: 0x1500}
      - {series: 'fabricd_link_drained{instance="ill", peer="c", rail="r1"}', values: 0x1500}
      - {series: 'fabricd_link_losses_total{instance="ill", rail="r1"}', values: 0+1x1500}
      - {series: 'fabricd_rail_strays_total{instance="ill", rail="r1"}', values: 0+60x1500}
      - {series: 'fabricd_rail_auth_failures_total{instance="ill", rail="r1"}', values: 0+1x1500}
      - {series: 'fabricd_user_memory_max_bytes{instance="ill"}', values: 95x1500}
      - {series: 'fabricd_user_memory_limit_bytes{instance="ill"}', values: 100x1500}
      - {series: 'process_open_fds{job="fabricd", instance="ill"}', values: 500x1500}
      - {series: 'process_max_fds{job="fabricd", instance="ill"}', values: 1024x1500}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 25h
        exp_samples: [{labels: "{}", value: 12}]
      - expr: count_over_time(ALERTS{alertstate="firing", instance="well"}[25h])
        eval_time: 25h
        exp_samples: []
