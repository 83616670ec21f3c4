# A Hub id, or a folder in the volume at /data.
modelId: ""
# More of the launcher's flags, such as --max-total-tokens=4096.
args: []
# More variables, in Kubernetes' form, such as OTEL_TRACES_SAMPLER.
env: []
# The name of a Secret whose keys become variables, such as HF_TOKEN and API_KEY.
existingSecret: ""
# Where traces go, such as http://collector:4317.
otlpEndpoint: ""

image:
  repository: outrider
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 1
# One shard for each. For the CPU image, 0.
gpus: 1
resources: {}
# A claim for models and compiled kernels. Without one, each new pod fetches and compiles them.
existingClaim: ""
# How long open requests may go on when a pod stops.
drainSeconds: 90
# Recreate, where no GPU is spare for a new pod beside the old.
strategy:
  type: RollingUpdate

# Shards in pods of their own, behind one router pod. They take the GPUs, the resources and the
# placement of this file, and `env` too. existingSecret must hold SHARD_TOKEN.
shards:
  # Copies of the model. With 0, the shards run in the router's pod.
  replicas: 0
  # Pods for each copy. Each is one pipeline stage, unless `args` give another number of them.
  hosts: 1
  # More of outrider-shard's flags, such as --quantize=fp8.
  args: []
  routerResources: {}

service:
  type: ClusterIP
  port: 80

podAnnotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "3000"
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
