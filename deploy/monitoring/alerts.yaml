# Prometheus rules for one deployment of aloft. The thresholds for latency and idle time are examples: set your own.
groups:
  - name: aloft-serving
    rules:
      - alert: AloftNoActiveGateway
        expr: >-
          absent(aloft_active == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No gateway is active, so no request is answered."
      - alert: AloftLedgerFailing
        expr: >-
          aloft_ledger_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot write its ledger, and refuses requests. Is its disk full?"
      - alert: AloftDatabaseAway
        expr: >-
          aloft_database_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Rows are waiting on {{ $labels.instance }}'s disk, and no machine can be launched."
      - alert: AloftModelHasNoWorker
        expr: >-
          aloft_queued_requests > 0 and aloft_replicas == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Requests for {{ $labels.model }} are waiting, and it has no worker. See aloft status."
      - alert: AloftRequestsFailing
        expr: >-
          sum by (model) (rate(aloft_requests_total{outcome=~"internal_error|no_worker|workers_lost|upstream_failed|upstream_timeout"}[5m]))
          / sum by (model) (rate(aloft_requests_total[5m])) > 0.02
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."
      - alert: AloftRequestsShed
        expr: >-
          sum by (model) (rate(aloft_requests_total{outcome=~"queue_full|queue_timeout|overloaded"}[5m]))
          / sum by (model) (rate(aloft_requests_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} are turned away for lack of capacity."
      - alert: AloftFirstTokenSlow
        expr: >-
          histogram_quantile(0.95, sum by (model, le) (rate(aloft_first_token_seconds_bucket[5m]))) > 2
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "One request in 20 for {{ $labels.model }} waits over {{ $value | humanizeDuration }} for its first token."
      - alert: AloftRegistryRefused
        expr: >-
          aloft_registry_refused == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The latest edit of the registry was refused. aloft status says why."

  - name: aloft-money
    rules:
      - alert: AloftPoolFailing
        expr: >-
          avg_over_time(aloft_pool_failing[15m]) > 0.25
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The pool {{ $labels.pool }} cannot be listed, or its launches keep failing."
      - alert: AloftMachineWillNotEnd
        expr: >-
          sum by (pool) (aloft_machines{state="ending"}) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The pool {{ $labels.pool }} has had a machine ending for half an hour. See aloft audit."
      - alert: AloftRentedMachinesIdle
        expr: >-
          sum by (pool) (rate(aloft_idle_usd_total{tier!="reserved"}[1h]))
          / sum by (pool) (rate(aloft_billed_usd_total{tier!="reserved"}[1h])) > 0.8
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of what the pool {{ $labels.pool }} costs is idle time."
      - alert: AloftNearHourlyLimit
        expr: >-
          (aloft_fleet_hourly_usd - aloft_upstream_hourly_usd) / aloft_fleet_max_hourly_usd > 0.9
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The fleet costs {{ $value | humanizePercentage }} of max_hourly_usd."
      - alert: AloftBudgetNearlySpent
        expr: >-
          aloft_budget_spent_usd / aloft_budget_usd > 0.8
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.workload }} has spent {{ $value | humanizePercentage }} of its budget."
