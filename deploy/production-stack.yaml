# Values for the vllm-stack Helm chart:  helm install vllm vllm/vllm-stack -f deploy/production-stack.yaml
servingEngineSpec:
  modelSpec:
    - name: model
      modelURL: MODEL
      repository: REGISTRY/ctx-engine # built from deploy/Dockerfile; for LMCache, on a BASE_IMAGE that has it
      tag: TAG
      replicaCount: 2
      requestGPU: 1
      requestCPU: 8
      requestMemory: 96Gi
      vllmConfig:
        enablePrefixCaching: true
        extraArgs: ["--kv-offloading-size", "64"] # GiB of host memory, as a second tier

# The router reads no documents, so clients send an affinity key.
routerSpec:
  routingLogic: session
  sessionKey: X-Session-ID
