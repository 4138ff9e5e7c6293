{{- if not .Values.keysSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "aloft.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "aloft.name" . }}
  labels: {{- include "aloft.labels" . | nindent 4 }}
data:
  {{- range list "admin-key" "metrics-key" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
