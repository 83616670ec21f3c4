apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "outrider.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  progressDeadlineSeconds: 3600 # a download is long
  strategy: {{ toJson .Values.strategy }}
  selector:
    matchLabels:
      {{- include "outrider.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "outrider.selector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      # The pause before the stop, the drain, and the exit.
      terminationGracePeriodSeconds: {{ add 5 .Values.drainSeconds 10 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {{ toJson .Values.podSecurityContext }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      containers:
        - name: outrider
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - {{ required "set modelId to a Hub id or a folder" .Values.modelId | printf "--model-id=%s" | quote }}
            - --port=3000
            - --json-output
            - --graceful-termination-timeout={{ int .Values.drainSeconds }}
            {{- with .Values.otlpEndpoint }}
            - {{ printf "--otlp-endpoint=%s" . | quote }}
            {{- end }}
            {{- range .Values.args }}
            - {{ . | quote }}
            {{- end }}
          env: {{ toJson .Values.env }}
          {{- with .Values.existingSecret }}
          envFrom:
            - secretRef:
                name: {{ . | quote }}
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
          securityContext: {{ toJson .Values.securityContext }}
          {{- $resources := deepCopy .Values.resources }}
          {{- if int .Values.gpus }}
          {{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" .Values.gpus)) }}
          {{- end }}
          resources: {{ toJson $resources }}
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: data
          {{- if .Values.existingClaim }}
          persistentVolumeClaim:
            claimName: {{ .Values.existingClaim | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: tmp
          emptyDir: {}
        - name: shm # for NCCL
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
