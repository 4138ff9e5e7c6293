image:
  # Build it from docker/Dockerfile, and push it where your cluster can pull it.
  # Pools with `engine: vllm` use this tag with -vllm after it: build that with DEVICE=vllm.
  # Other pools with `device: cuda` use it with -cuda after it: build that with DEVICE=cuda.
  repository: aloft
  tag: ""                       # default: the chart's appVersion
  pullSecrets: []

# The chart writes [server], [fleet] and [pools]. This is the rest of models.toml. Gateways follow edits to it.
registry: |
  [models.chat]
  source = "HuggingFaceTB/SmolLM2-360M-Instruct"

# More keys for [server] and [fleet], such as max_hourly_usd.
server: {}
fleet: {}

# Each is a pool of worker pods. Beside the four keys below, it takes those of [pools.NAME].
#   engine:           `vllm` gives its pods the image that has vLLM, and a volume named `shm` of 4Gi for /dev/shm
#   pod:              laid over the spec of the chart's own worker pod, for selectors, tolerations and volumes;
#                     a volume named `models` replaces the empty one that downloads go to
#   container:        laid over its one container, for the image and the resources
#   pending_timeout:  how long a pod may wait for a node
# Set a pool to null to remove it. examples/vllm-spot.yaml has pools of GPUs that run vLLM.
pools:
  cpu:
    tier: reserved
    hourly_usd: 0.10            # an example: put in what one pod's share of its node costs
    max_machines: 2
    memory: 2 GiB
    container:
      resources:
        limits: { cpu: "2", memory: 3Gi }

gateway:
  # More than one needs `database`. One is active and Ready; the others stand by, and are not Ready.
  replicas: 1
  resources:
    requests: { cpu: 500m, memory: 512Mi }
    limits: { memory: 2Gi }
  # For the ledger, and clients' files and stored responses, of which one workload can have a little under half.
  # With `database`, it is only for the rows that wait while that is away.
  storage: { size: 10Gi, className: "" }
  env: []
  nodeSelector: {}
  tolerations: []

# A Secret with the PostgreSQL URL. Without one, the ledger is SQLite on the gateway's volume.
database:
  secret: ""
  key: url

# A Secret with `admin-key` and `metrics-key`. Without one, the chart makes its own at install, and keeps it.
# Tools that only render the chart, such as Argo CD, need one of yours.
keysSecret: ""

# A Secret with `token`, for gated models.
huggingFaceSecret: ""

# A kubernetes.io/tls Secret with `ca.crt`, whose certificate names the Service as NAME.NAMESPACE.svc.
tlsSecret: ""

service:
  type: ClusterIP
  port: 8080
  annotations: {}

serviceAccount:
  # For an IAM role, if the registry also has ec2 pools.
  annotations: {}

# For the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
