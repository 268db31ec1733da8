apiVersion: v1
kind: ConfigMap
metadata:
  name: radiance-hooks
data:
  # Further keys become files beside this one, so a hook's Python can live here too.
  hooks.toml: |
    [hooks.fused_quant]
    enabled = true

    [hooks.attn_quant]
    enabled = true
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  selector:
    matchLabels: { app: vllm }
  template:
    metadata:
      labels: { app: vllm }
    spec:
      containers:
        - name: vllm
          image: vllm-radiance # built from the Dockerfile beside this file
          args: ["/models/qwen3.5-fp8"]
          env:
            - { name: RADIANCE_HOOKS_CONFIG, value: /etc/radiance/hooks.toml }
            # The pod never becomes ready unless these hooks fired.
            - { name: RADIANCE_REQUIRE, value: "fused_quant,attn_quant" }
            # We write nothing to the install. vLLM and Triton keep their caches here.
            - { name: HOME, value: /tmp }
          securityContext: { readOnlyRootFilesystem: true }
          resources:
            limits: { nvidia.com/gpu: 1 }
          readinessProbe:
            httpGet: { path: /health, port: 8000 }
          volumeMounts:
            - { name: hooks, mountPath: /etc/radiance, readOnly: true }
            - { name: models, mountPath: /models, readOnly: true }
            - { name: scratch, mountPath: /tmp }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - { name: hooks, configMap: { name: radiance-hooks } }
        - { name: models, persistentVolumeClaim: { claimName: models } }
        - { name: scratch, emptyDir: {} }
        - { name: shared-memory, emptyDir: { medium: Memory } }
