# Two gateways on PostgreSQL, one GPU that always runs, and spot GPUs for the peaks. The prices are examples.
# The workers run aloft's own CUDA engine. vllm-spot.yaml is the same fleet on vLLM.
gateway:
  replicas: 2
database:
  secret: aloft-database
fleet:
  max_hourly_usd: 10

registry: |
  [models.chat]
  source = "Qwen/Qwen3-8B"

pools:
  cpu: null
  baseline:
    tier: reserved
    hourly_usd: 0.80
    device: cuda
    min_machines: 1
    max_machines: 1
    container: &gpu
      resources:
        # For the weights, which are 16 GB. Without it, the pod may land on a node whose disk is too small.
        requests: { ephemeral-storage: 24Gi }
        limits: { nvidia.com/gpu: 1, memory: 14Gi }
    pod:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists }
  spot:
    tier: spot
    hourly_usd: 0.35
    device: cuda
    max_machines: 8
    max_lifetime: 12h
    container: *gpu
    pod:
      # Karpenter's label. GKE's is cloud.google.com/gke-spot: "true", and EKS node groups have
      # eks.amazonaws.com/capacityType: SPOT. AKS has kubernetes.azure.com/scalesetpriority: spot, as a taint too.
      nodeSelector:
        karpenter.sh/capacity-type: spot
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists }
