{{- if int (.Values.shards | default dict).replicas }}
{{- $_ := required "set existingSecret to a Secret with SHARD_TOKEN" .Values.existingSecret }}
{{- $name := include "outrider.shardsName" . }}
{{- $hosts := int .Values.shards.hosts }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
spec:
  serviceName: {{ $name }}
  replicas: {{ mul .Values.shards.replicas $hosts }}
  podManagementPolicy: Parallel # a copy's pods wait for each other
  selector:
    matchLabels:
      {{- include "outrider.shardsSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "outrider.shardsSelector" . | nindent 8 }}
    spec:
      {{- include "outrider.pod" . | nindent 6 }}
      {{- include "outrider.placement" . | nindent 6 }}
      containers:
        - name: shards
          {{- include "outrider.container" . | nindent 10 }}
          # When one rank ends, all of its copy do, and Kubernetes starts them again.
          command:
            - sh
            - -c
            - >-
              pod=${HOSTNAME##*-}; host=$(expr "$pod" % {{ $hosts }});
              exec torchrun --nnodes={{ $hosts }} --node-rank="$host"
              --nproc-per-node={{ max .Values.gpus 1 }}
              --master-addr="{{ $name }}-$(expr "$pod" - "$host").{{ $name }}"
              -m -- outrider_shard "$@"
            - sh
          args:
            - {{ include "outrider.modelId" . | quote }}
            - --listen=[::]:9000
            - --json-output
            - --pipeline-parallel-size={{ $hosts }}
            {{- with .Values.otlpEndpoint }}
            - {{ printf "--otlp-endpoint=%s" . | quote }}
            {{- end }}
            {{- range .Values.shards.args }}
            - {{ . | quote }}
            {{- end }}
          resources: {{ include "outrider.resources" . }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "outrider.shardsSelector" . | nindent 4 }}
---
# What the ranks send each other has no credentials.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
spec:
  podSelector:
    matchLabels:
      {{- include "outrider.shardsSelector" . | nindent 6 }}
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "outrider.shardsSelector" . | nindent 14 }}
        - podSelector:
            matchLabels:
              {{- include "outrider.selector" . | nindent 14 }}
{{- end }}
