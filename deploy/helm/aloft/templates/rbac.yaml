apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "aloft.name" . }}
  labels: {{- include "aloft.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
---
# All that the gateway asks of the cluster. Workers get no token at all.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "aloft.name" . }}
  labels: {{- include "aloft.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, list, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "aloft.name" . }}
  labels: {{- include "aloft.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "aloft.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "aloft.name" . }}
    namespace: {{ .Release.Namespace | quote }}
