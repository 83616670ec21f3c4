# Outrider as an application's sidecar (Kubernetes 1.29 or later). It listens on a Unix socket
# that only this pod can reach. The application starts once the model is warm, and stops first.
apiVersion: v1
kind: Pod
metadata:
  name: app-with-outrider
spec:
  terminationGracePeriodSeconds: 130
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
  initContainers:
    - name: outrider
      image: outrider:0.1.0
      restartPolicy: Always
      args:
        - --model-id=HuggingFaceTB/SmolLM2-135M-Instruct
        - --unix-socket=/run/outrider/http.sock
        - --json-output
      startupProbe:
        exec:
          command: [curl, -fs, --unix-socket, /run/outrider/http.sock, http://localhost/health]
        periodSeconds: 2
        failureThreshold: 900
      livenessProbe:
        exec:
          command: [curl, -fs, --unix-socket, /run/outrider/http.sock, http://localhost/live]
        timeoutSeconds: 10
        failureThreshold: 6
      resources:
        limits:
          nvidia.com/gpu: 1
      volumeMounts:
        - { name: socket, mountPath: /run/outrider }
        - { name: data, mountPath: /data }
  containers:
    - name: app
      image: curlimages/curl:8.16.0
      command: [sh, -c]
      args:
        - |
          while curl -s --unix-socket /run/outrider/http.sock http://localhost/generate \
            --json '{"inputs": "The capital of France is", "parameters": {"max_new_tokens": 20}}'
          do sleep 10; done
      volumeMounts:
        - { name: socket, mountPath: /run/outrider }
  volumes:
    - { name: socket, emptyDir: {} }
    - { name: data, emptyDir: {} }
