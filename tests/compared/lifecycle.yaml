# How pods end, restart and wait. A pod that never ends names its lasting STATUS in `settles`.
{apiVersion: v1, kind: Pod, metadata: {name: succeeds}, spec: {restartPolicy: Never, containers: [
  {name: app, image: "busybox:1.36", command: [echo, done]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: fails-with-message}, spec: {restartPolicy: Never, containers: [
  {name: app, image: "busybox:1.36", terminationMessagePath: /tmp/why, command: [sh, -c, "echo no luck > /tmp/why; exit 7"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: message-from-log}, spec: {restartPolicy: Never, containers: [
  {name: app, image: "busybox:1.36", terminationMessagePolicy: FallbackToLogsOnError, command: [sh, -c, "seq 100; exit 2"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: one-of-two-fails}, spec: {restartPolicy: Never, containers: [
  {name: a, image: "busybox:1.36", command: [sh, -c, "exit 3"]},
  {name: b, image: "busybox:1.36", command: [sleep, "2"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: out-of-memory}, spec: {restartPolicy: Never, containers: [
  {name: app, image: "busybox:1.36", resources: {limits: {memory: 32Mi}},
   command: [sh, -c, "sleep 1; exec dd if=/dev/zero of=/dev/null bs=200M count=1"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: no-such-program}, spec: {restartPolicy: Never, containers: [
  {name: app, image: "busybox:1.36", command: [/missing]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: second-try}, spec: {restartPolicy: OnFailure, volumes: [{name: v}], containers: [
  {name: app, image: "busybox:1.36", volumeMounts: [{name: v, mountPath: /v}], command: [sh, -c, "! mkdir /v/tried 2>/dev/null"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: always-again, annotations: {settles: Running}}, spec: {volumes: [{name: v}], containers: [
  {name: app, image: "busybox:1.36", volumeMounts: [{name: v, mountPath: /v}], command: [sh, -c, "mkdir /v/tried 2>/dev/null || sleep 999"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: crash-loop, annotations: {settles: CrashLoopBackOff}}, spec: {containers: [
  {name: app, image: "busybox:1.36", command: [sh, -c, "exit 4"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: past-deadline}, spec: {restartPolicy: Never, activeDeadlineSeconds: 45, containers: [
  {name: app, image: "busybox:1.36", command: [sh, -c, "trap 'exit 9' TERM; sleep 999 & wait"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: inits-in-order}, spec: {restartPolicy: Never, volumes: [{name: v}],
  initContainers: [
    {name: one, image: "busybox:1.36", volumeMounts: &v [{name: v, mountPath: /v}], command: [sh, -c, "echo one >> /v/f"]},
    {name: two, image: "busybox:1.36", volumeMounts: *v, command: [sh, -c, "echo two >> /v/f"]}],
  containers: [{name: app, image: "busybox:1.36", volumeMounts: *v, command: [cat, /v/f]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: init-fails}, spec: {restartPolicy: Never,
  initContainers: [{name: init, image: "busybox:1.36", command: [sh, -c, "exit 5"]}],
  containers: [{name: app, image: "busybox:1.36", command: ["true"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: init-second-try}, spec: {restartPolicy: OnFailure, volumes: [{name: v}],
  initContainers: [{name: init, image: "busybox:1.36", volumeMounts: [{name: v, mountPath: /v}], command: [sh, -c, "! mkdir /v/tried 2>/dev/null"]}],
  containers: [{name: app, image: "busybox:1.36", command: ["true"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: sidecar-is-stopped}, spec: {restartPolicy: Never,
  initContainers: [{name: side, restartPolicy: Always, image: "busybox:1.36", command: [sh, -c, "trap 'exit 6' TERM; touch /up; sleep 999 & wait"],
    startupProbe: {exec: {command: [test, -e, /up]}, periodSeconds: 1, timeoutSeconds: 20, failureThreshold: 60}}],
  containers: [{name: app, image: "busybox:1.36", command: ["true"]}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: not-alive}, spec: {restartPolicy: Never, containers: [
  {name: app, image: "busybox:1.36", command: [sleep, "999"],
   livenessProbe: {tcpSocket: {port: 1}, periodSeconds: 1, failureThreshold: 1, terminationGracePeriodSeconds: 1}}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: never-starts-up}, spec: {restartPolicy: Never, containers: [
  {name: app, image: "busybox:1.36", command: [sh, -c, "trap 'cat /said; exit 8' TERM; sleep 999 & wait"],
   lifecycle: {preStop: {exec: {command: [sh, -c, "echo hook first > /said"]}}},
   startupProbe: {exec: {command: ["false"]}, periodSeconds: 1, failureThreshold: 2}}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: not-ready, annotations: {settles: Running}}, spec: {containers: [
  {name: app, image: "busybox:1.36", command: [sleep, "999"], readinessProbe: {httpGet: {port: 1}}}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: bad-hook}, spec: {restartPolicy: Never, terminationGracePeriodSeconds: 1, containers: [
  {name: app, image: "busybox:1.36", command: [sleep, "999"], lifecycle: {postStart: {exec: {command: ["false"]}}}}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: no-such-image, annotations: {settles: ImagePullBackOff}}, spec: {containers: [
  {name: app, image: "absent:1"}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: never-pulls, annotations: {settles: ErrImageNeverPull}}, spec: {containers: [
  {name: app, image: "absent:2", imagePullPolicy: Never}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: bad-image-name, annotations: {settles: InvalidImageName}}, spec: {containers: [
  {name: app, image: "Upper/Case:1"}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: elsewhere, annotations: {settles: Pending}}, spec: {
  nodeSelector: {kubernetes.io/os: windows}, containers: [{name: app, image: busybox}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: memory-volume}, spec: {restartPolicy: Never, terminationGracePeriodSeconds: 1,
  volumes: [{name: v, emptyDir: {medium: Memory, sizeLimit: 1Mi}}], containers: [
  {name: app, image: "busybox:1.36", volumeMounts: [{name: v, mountPath: /v}], command: [sh, -c, "df -k /v | awk '{print $2}'; stat -c %a /v"]}]}}
