# Every value of the released chart. Each has a mark of its own, to be found in what the chart renders.
image: { repository: set-repository, tag: set-tag, pullSecrets: [{ name: set-pull-secret }] }
registry: |
  [models.set-model]
  source = "a/b"
server: { max_connections: 7701 }
fleet: { max_hourly_usd: 7702 }
pools:
  cpu: null
  set-pool:
    max_machines: 7703
    pending_timeout: 7704s
    pod: { nodeSelector: { set-worker-node: a } }
    container: { resources: { limits: { memory: 7705Mi } } }
gateway:
  replicas: 7706
  resources: { requests: { cpu: 7707m } }
  storage: { size: 7708Gi, className: set-class }
  env: [{ name: A, value: set-variable }]
  nodeSelector: { set-gateway-node: a }
  tolerations: [{ key: set-toleration }]
database: { secret: set-database-secret, key: set-database-key }
keysSecret: set-keys
huggingFaceSecret: set-hub
tlsSecret: set-tls
service: { type: NodePort, port: 7709, annotations: { set-service-note: a } }
serviceAccount: { annotations: { set-account-note: a } }
podMonitor: { enabled: true, labels: { set-monitor-label: a } }
