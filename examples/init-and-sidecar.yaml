# An init container runs to its end first. A sidecar starts next, and is stopped after the app.
# Prints: [app] made by the init container
# Prints: [server] stopping last
apiVersion: v1
kind: Pod
metadata: {name: init-and-sidecar}
spec:
  restartPolicy: Never
  volumes: [{name: pages, emptyDir: {}}]
  initContainers:
    - name: prepare
      image: busybox:1.36
      command: [sh, -c, "echo made by the init container > /pages/index.html"]
      volumeMounts: [{name: pages, mountPath: /pages}]
    - name: server
      restartPolicy: Always
      image: busybox:1.36
      command: [sh, -c, "trap 'echo stopping last; exit' TERM; httpd -f -p 8080 -h /pages & wait"]
      volumeMounts: [{name: pages, mountPath: /pages}]
      startupProbe: {tcpSocket: {port: 8080}}
  containers:
    - name: app
      image: busybox:1.36
      command: [wget, -qO-, "http://127.0.0.1:8080"]
