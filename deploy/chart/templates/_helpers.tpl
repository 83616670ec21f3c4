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
