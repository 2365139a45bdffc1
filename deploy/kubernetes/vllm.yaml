# vLLM's OpenAI endpoint on one GPU, beside a daemon that keeps its prefixes in host memory and on the
# disk. They outlive a restart of vLLM's container. docs/vllm.md explains the flags, and
# docs/tested.md says how far this file has been tested.
#
#   kubectl create secret generic vllm --from-literal=api-key=$(openssl rand -hex 32)
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  strategy: {type: Recreate} # a second pod would wait for a second GPU
  template:
    metadata:
      labels: {app: vllm}
    spec:
      runtimeClassName: nvidia
      # The Service would add VLLM_PORT, which vLLM takes for a setting.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        - name: attnd
          image: registry.example.com/attnd:cpu
          restartPolicy: Always # a sidecar
          args:
            - serve
            - --kv-memory=24GiB
            - --spill-dir=/var/lib/attnd/spill
            - --spill-disk=64GiB
            - --log-format=json
          ports:
            - {name: http, containerPort: 9477}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          # It has no readiness probe, since vLLM serves on without it.
          resources:
            requests: {cpu: "2", memory: 32Gi, ephemeral-storage: 72Gi}
            limits: {memory: 32Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/attnd}
            - {name: state, mountPath: /var/lib/attnd}
      containers:
        - name: vllm
          image: registry.example.com/attnd:vllm
          args:
            - serve
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --attention-backend=ATTND
            - '--kv-transfer-config={"kv_connector": "AttndConnector", "kv_role": "kv_both"}'
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: vllm, key: api-key}
          ports:
            - {name: openai, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: openai}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /health, port: openai}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/attnd}
            - {name: models, mountPath: /var/lib/attnd} # its home
            - {name: shm, mountPath: /dev/shm} # for vLLM's own processes
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: state, emptyDir: {}}
        - {name: models, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app: vllm}
  ports:
    - {name: openai, port: 8000, targetPort: openai}
