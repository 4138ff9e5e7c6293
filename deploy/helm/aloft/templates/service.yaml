# Only the active gateway is Ready, so clients and workers reach no other.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "aloft.name" . }}
  labels: {{- include "aloft.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "aloft.gatewayLabels" . | nindent 4 }}
  ports:
    - { name: api, port: {{ .Values.service.port }}, targetPort: api }
