{{- define "outrider.name" -}}
{{- hasPrefix "outrider" .Release.Name | ternary .Release.Name (printf "outrider-%s" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "outrider.selector" -}}
app.kubernetes.io/name: outrider
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "outrider.metadata" -}}
name: {{ include "outrider.name" . }}
labels:
  {{- include "outrider.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "outrider.shardsName" -}}
{{- include "outrider.name" . | trunc 45 | trimSuffix "-" }}-shards
{{- end -}}

{{- define "outrider.shardsSelector" -}}
app.kubernetes.io/name: outrider-shards
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "outrider.shardAddresses" -}}
{{- $name := include "outrider.shardsName" . -}}
{{- $addresses := list -}}
{{- range $pod := until (int (mul .Values.shards.replicas .Values.shards.hosts)) -}}
{{- range $rank := until (int (max $.Values.gpus 1)) -}}
{{- $addresses = printf "%s-%d.%s:%d" $name $pod $name (add 9000 $rank) | append $addresses -}}
{{- end -}}
{{- end -}}
{{- join "," $addresses -}}
{{- end -}}

{{- define "outrider.modelId" -}}
{{- required "set modelId to a Hub id or a folder" .Values.modelId -}}
{{- end -}}

{{- define "outrider.pod" -}}
# The pause before the stop, the drain, and the exit.
terminationGracePeriodSeconds: {{ add 5 .Values.drainSeconds 10 }}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{ toJson .Values.podSecurityContext }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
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
{{- end -}}

{{- define "outrider.placement" -}}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
affinity: {{ toJson .Values.affinity }}
{{- with .Values.runtimeClassName }}
runtimeClassName: {{ . | quote }}
{{- end }}
{{- end -}}

{{- define "outrider.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
env: {{ toJson .Values.env }}
{{- with .Values.existingSecret }}
envFrom:
  - secretRef:
      name: {{ . | quote }}
{{- end }}
securityContext: {{ toJson .Values.securityContext }}
volumeMounts:
  - { name: data, mountPath: /data }
  - { name: tmp, mountPath: /tmp }
  - { name: shm, mountPath: /dev/shm }
{{- end -}}

{{- define "outrider.resources" -}}
{{- $resources := deepCopy .Values.resources -}}
{{- if int .Values.gpus -}}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" .Values.gpus)) -}}
{{- end -}}
{{- toJson $resources -}}
{{- end -}}
