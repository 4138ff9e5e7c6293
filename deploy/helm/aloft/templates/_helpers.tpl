{{- define "aloft.name" -}}
{{ ternary .Release.Name (printf "%s-aloft" .Release.Name) (contains "aloft" .Release.Name) | trunc 44 | trimSuffix "-" }}
{{- end }}

{{- define "aloft.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "aloft.keys" -}}
{{ .Values.keysSecret | default (include "aloft.name" .) }}
{{- end }}

{{- define "aloft.host" -}}
{{ include "aloft.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "aloft.labels" -}}
app.kubernetes.io/name: aloft
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "aloft.gatewayLabels" -}}
{{ include "aloft.labels" . }}
app.kubernetes.io/component: gateway
{{- end }}

{{- define "aloft.podSecurity" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: { type: RuntimeDefault }
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{- define "aloft.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{- define "aloft.hubToken" -}}
{{- with .Values.huggingFaceSecret -}}
- name: HF_TOKEN
  valueFrom: { secretKeyRef: { name: {{ quote . }}, key: token } }
{{- end }}
{{- end }}

{{/* JSON's strings, numbers and lists are TOML's too. */}}
{{- define "aloft.toml" -}}
{{- range $key, $value := . }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}

{{/* Lays `over` on `base`. Lists are joined, so that one more volume or variable loses none of the chart's. */}}
{{- define "aloft.overlay" -}}
{{- $merged := mergeOverwrite (deepCopy .base) (deepCopy (.over | default dict)) }}
{{- range $key, $value := .over }}
{{- if and (kindIs "slice" $value) (get $.base $key) }}
{{- $_ := set $merged $key (concat (get $.base $key) $value) }}
{{- end }}
{{- end }}
{{- toYaml $merged }}
{{- end }}
