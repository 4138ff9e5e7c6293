{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "aloft.name" . }}
  labels: {{ merge (include "aloft.labels" . | fromYaml) .Values.podMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "aloft.gatewayLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: api
      authorization:
        credentials: { name: {{ include "aloft.keys" . | quote }}, key: metrics-key }
      {{- with .Values.tlsSecret }}
      scheme: https
      tlsConfig:
        serverName: {{ include "aloft.host" $ }}
        ca: { secret: { name: {{ quote . }}, key: ca.crt } }
      {{- end }}
{{- end }}
