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
# Compiled graphs and kernels. With them, a restart skips most of the compilation.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vllm-cache
spec:
  accessModes: [ReadWriteOnce] # replicas on several nodes need ReadWriteMany
  resources:
    requests: { storage: 20Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  progressDeadlineSeconds: 1900
  strategy: { type: Recreate } # the old pod must first release the card and the cache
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
            # We write nothing to the install. vLLM, Triton and FlashInfer keep their caches under HOME.
            - { name: HOME, value: /cache }
            - { name: TORCHINDUCTOR_CACHE_DIR, value: /cache/inductor }
          securityContext: { readOnlyRootFilesystem: true }
          resources:
            limits: { nvidia.com/gpu: 1 }
          ports:
            - { name: http, containerPort: 8000 }
          # The first start loads the weights and compiles. The other probes wait for this one, for up to 30 minutes.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: { path: /health, port: http }
          volumeMounts:
            - { name: hooks, mountPath: /etc/radiance, readOnly: true }
            - { name: models, mountPath: /models, readOnly: true }
            - { name: cache, mountPath: /cache }
            - { name: scratch, mountPath: /tmp }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - { name: hooks, configMap: { name: radiance-hooks } }
        - { name: models, persistentVolumeClaim: { claimName: models } }
        - { name: cache, persistentVolumeClaim: { claimName: vllm-cache } }
        - { name: scratch, emptyDir: {} }
        - { name: shared-memory, emptyDir: { medium: Memory } }
