# The container spoils its own liveness probe once, so it is stopped and started again.
# Prints: Liveness probe failed
# Prints: [app] the preStop hook ran before this restart
apiVersion: v1
kind: Pod
metadata: {name: probes-and-hooks}
spec:
  restartPolicy: OnFailure
  volumes: [{name: state, emptyDir: {}}]
  containers:
    - name: app
      image: busybox:1.36
      ports: [{name: http, containerPort: 8080}]
      volumeMounts: [{name: state, mountPath: /state}]
      command:
        - sh
        - -c
        - |
          [ ! -e /state/stopped ] || exec echo "the preStop hook ran before this restart"
          trap 'exit 1' TERM
          httpd -p 8080 -h /state
          sleep 3; rm /state/healthy
          sleep 600 & wait
      lifecycle:
        postStart: {exec: {command: [touch, /state/healthy]}}
        preStop: {exec: {command: [touch, /state/stopped]}}
      startupProbe: {tcpSocket: {port: http}}
      readinessProbe: {exec: {command: [test, -e, /state/healthy]}}
      livenessProbe: {httpGet: {port: http, path: /healthy}, periodSeconds: 1, failureThreshold: 2}
