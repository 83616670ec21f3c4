{{- $isApart := int (.Values.shards | default dict).replicas }}
{{- if and $isApart (gt (int .Values.replicas) 1) }}
{{- fail "only one router may use the shards: raise shards.replicas, and leave replicas at 1" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "outrider.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  progressDeadlineSeconds: 3600 # a download is long
  strategy: {{ ternary (dict "type" "Recreate") .Values.strategy (gt $isApart 0) | toJson }}
  selector:
    matchLabels:
      {{- include "outrider.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "outrider.selector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "outrider.pod" . | nindent 6 }}
      {{- if not $isApart }}
      {{- include "outrider.placement" . | nindent 6 }}
      {{- end }}
      containers:
        - name: outrider
          {{- include "outrider.container" . | nindent 10 }}
          args:
            - {{ include "outrider.modelId" . | printf "--model-id=%s" | quote }}
            - --port=3000
            - --json-output
            - --graceful-termination-timeout={{ int .Values.drainSeconds }}
            {{- with .Values.otlpEndpoint }}
            - {{ printf "--otlp-endpoint=%s" . | quote }}
            {{- end }}
            {{- if $isApart }}
            - --num-replicas={{ $isApart }}
            - --shard-addresses={{ include "outrider.shardAddresses" . }}
            - --connect-timeout=3600
            {{- end }}
            {{- range .Values.args }}
            - {{ . | quote }}
            {{- end }}
          ports:
            - name: http
              containerPort: 3000
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
          # It needs no startup probe. The launcher mends a frozen router before this gives up.
          livenessProbe:
            httpGet: { path: /live, port: http }
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop: # until the Service has stopped sending new connections here
              exec:
                command: [sleep, "5"]
          {{- if $isApart }}
          resources: {{ toJson .Values.shards.routerResources }}
          {{- else }}
          resources: {{ include "outrider.resources" . }}
          {{- end }}
