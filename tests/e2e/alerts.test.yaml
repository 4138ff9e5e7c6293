rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'aloft_active{instance="a"}', values: 1x5 0x200 }
      - { series: 'aloft_active{instance="b"}', values: 0x5 1x100 0x100 }
      - { series: 'aloft_requests_total{model="chat",outcome="ok"}', values: 0+90x200 }
      - { series: 'aloft_requests_total{model="chat",outcome="invalid_value"}', values: 0+10x100 1000x100 }
      - { series: 'aloft_requests_total{model="chat",outcome="no_worker"}', values: 0x100 0+10x100 }
      - { series: 'aloft_billed_usd_total{pool="gpu",tier="spot"}', values: 0+10x200 }
      - { series: 'aloft_idle_usd_total{pool="gpu",tier="spot"}', values: 0+9x200 }
      - { series: 'aloft_billed_usd_total{pool="own",tier="reserved"}', values: 0+10x200 }
      - { series: 'aloft_idle_usd_total{pool="own",tier="reserved"}', values: 0+10x200 }
    promql_expr_test:
      # A takeover, clients' own mistakes and an idle machine that is paid for anyway wake nobody.
      - { eval_time: 30m, expr: 'ALERTS{alertstate="firing"}', exp_samples: [] }
      - eval_time: 150m
        expr: count by (alertname, pool) (ALERTS{alertstate="firing"})
        exp_samples:
          - { labels: '{alertname="AloftNoActiveGateway"}', value: 1 }
          - { labels: '{alertname="AloftRequestsFailing"}', value: 1 }
          - { labels: '{alertname="AloftRentedMachinesIdle",pool="gpu"}', value: 1 }
