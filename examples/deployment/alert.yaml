# For the Prometheus Operator. It scrapes the Deployment beside this file.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: vllm
spec:
  selector:
    matchLabels: { app: vllm }
  podMetricsEndpoints:
    - port: http
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: radiance-hooks
spec:
  groups:
    - name: radiance-hooks
      rules:
        - alert: RadianceHookFailed
          expr: max by (namespace, pod, hook) (radiance_hook_state{state="failed"}) == 1
          labels: { severity: warning }
          annotations:
            summary: "The hook {{ $labels.hook }} has failed in {{ $labels.pod }}, and some layers run as stock."
            description: "For the reason: kubectl logs -n {{ $labels.namespace }} {{ $labels.pod }} | radiance-hooks report -"
