# Values to add to those of the llm-d-modelservice Helm chart. Helm replaces lists, so copy your containers' other keys.
# Build the image on the vLLM that your llm-d release has. Both sides need the same image and CTX_ENGINE_ variables.
prefill:
  containers:
    - name: vllm
      image: REGISTRY/ctx-engine:TAG
      modelCommand: vllmServe
      args: ["--kv-transfer-config", '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}']
decode:
  containers:
    - name: vllm
      image: REGISTRY/ctx-engine:TAG
      modelCommand: vllmServe
      args: ["--kv-transfer-config", '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}']
