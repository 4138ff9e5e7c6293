# vLLM on one GPU that always runs, and on spot GPUs for the peaks, behind two gateways on PostgreSQL.
# The prices are examples. This has never run on a real cluster.
gateway:
  replicas: 2
database:
  secret: aloft-database
fleet:
  max_hourly_usd: 10

# For a gated model: kubectl create secret generic aloft-hub --from-literal token=…
# huggingFaceSecret: aloft-hub

registry: |
  [models.chat]
  source = "Qwen/Qwen3-8B"
  engine = "vllm"
  context = 16384

pools:
  cpu: null
  baseline:
    engine: vllm
    tier: reserved
    hourly_usd: 1.00
    device: cuda
    min_machines: 1
    max_machines: 1
    # A pod may wait for a new node. Then it pulls the image, downloads the weights, and starts vLLM.
    pending_timeout: 10 min
    boot_timeout: 40 min
    container: &gpu
      resources:
        # The disk is for the weights and for what vLLM compiles.
        requests: { cpu: "4", ephemeral-storage: 40Gi }
        limits: { nvidia.com/gpu: 1, memory: 24Gi }
    pod:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists }
  spot:
    engine: vllm
    tier: spot
    hourly_usd: 0.45
    device: cuda
    max_machines: 8
    max_lifetime: 12h
    # A start takes minutes, so an idle machine is worth keeping for longer than usual.
    idle_timeout: 15 min
    pending_timeout: 10 min
    boot_timeout: 40 min
    container: *gpu
    pod:
      # Karpenter's label. GKE's is cloud.google.com/gke-spot: "true", and EKS node groups have
      # eks.amazonaws.com/capacityType: SPOT. AKS has kubernetes.azure.com/scalesetpriority: spot, as a taint too.
      nodeSelector:
        karpenter.sh/capacity-type: spot
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists }
      # With a ReadWriteMany claim, only the first pod downloads the weights.
      # volumes:
      #   - { name: models, persistentVolumeClaim: { claimName: aloft-models } }
