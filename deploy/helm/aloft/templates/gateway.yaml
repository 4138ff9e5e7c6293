{{- $hasStandbys := gt (int .Values.gateway.replicas) 1 }}
{{- if and $hasStandbys (not .Values.database.secret) }}
{{- fail "more than one gateway needs PostgreSQL: set database.secret" }}
{{- end }}
{{- $scheme := empty .Values.tlsSecret | ternary "HTTP" "HTTPS" }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "aloft.name" . }}
  labels: {{- include "aloft.gatewayLabels" . | nindent 4 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  serviceName: {{ include "aloft.name" . }}
  # A standby is never Ready, so nothing may wait for it to be.
  podManagementPolicy: Parallel
  updateStrategy:
    type: {{ $hasStandbys | ternary "OnDelete" "RollingUpdate" }}
  selector:
    matchLabels: {{- include "aloft.gatewayLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "aloft.gatewayLabels" . | nindent 8 }}
      annotations:
        # [server] is read only at the start.
        aloft/server: {{ toJson .Values.server | sha256sum | quote }}
    spec:
      serviceAccountName: {{ include "aloft.name" . }}
      {{- include "aloft.podSecurity" . | nindent 6 }}
      # Replies get 30 s to finish, and the ledger a few more.
      terminationGracePeriodSeconds: 60
      nodeSelector: {{ toJson .Values.gateway.nodeSelector }}
      tolerations: {{ toJson .Values.gateway.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "aloft.gatewayLabels" . | nindent 14 }}
      containers:
        - name: gateway
          image: {{ include "aloft.image" . | quote }}
          args: [serve]
          {{- include "aloft.containerSecurity" . | nindent 10 }}
          env:
            - { name: ALOFT_CONFIG, value: /etc/aloft/models.toml }
            - name: ALOFT_ADMIN_KEY
              valueFrom: { secretKeyRef: { name: {{ include "aloft.keys" . | quote }}, key: admin-key } }
            - name: ALOFT_METRICS_KEY
              valueFrom: { secretKeyRef: { name: {{ include "aloft.keys" . | quote }}, key: metrics-key } }
            {{- with .Values.database.secret }}
            - name: DATABASE_URL
              valueFrom: { secretKeyRef: { name: {{ quote . }}, key: {{ quote $.Values.database.key }} } }
            {{- end }}
            {{- if .Values.tlsSecret }}
            - { name: SSL_CERT_DIR, value: "/etc/ssl/certs:/etc/aloft-tls" }
            {{- end }}
            {{- include "aloft.hubToken" . | nindent 12 }}
            {{- range .Values.gateway.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: api, containerPort: 8080 }
          startupProbe:
            httpGet: { path: /health, port: api, scheme: {{ $scheme }} }
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /health, port: api, scheme: {{ $scheme }} }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /ready, port: api, scheme: {{ $scheme }} }
            periodSeconds: 1
            timeoutSeconds: 3
          resources: {{ toJson .Values.gateway.resources }}
          volumeMounts:
            - { name: registry, mountPath: /etc/aloft }
            - { name: data, mountPath: /var/lib/aloft }
            - { name: tmp, mountPath: /tmp }
            {{- if .Values.tlsSecret }}
            - { name: tls, mountPath: /etc/aloft-tls }
            {{- end }}
      volumes:
        - { name: registry, configMap: { name: {{ include "aloft.name" . }} } }
        - { name: tmp, emptyDir: {} }
        {{- with .Values.tlsSecret }}
        - { name: tls, secret: { secretName: {{ quote . }} } }
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.gateway.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ .Values.gateway.storage.size }} }
