# Two containers that share localhost and a volume. `make run` runs this.
apiVersion: v1
kind: Pod
metadata: {name: two-containers}
spec:
  restartPolicy: Never
  volumes: [{name: shared, emptyDir: {}}]
  containers:
    - name: server
      image: busybox:1.36
      volumeMounts: [{name: shared, mountPath: /shared}]
      command:
        - sh
        - -ec
        - |
          echo 'hello over localhost' > /var/www/index.html
          httpd -p 8080 -h /var/www
          until [ -s /shared/reply ]; do sleep 0.1; done
          echo "the client wrote: $(cat /shared/reply)"
    - name: client
      image: busybox:1.36
      volumeMounts: [{name: shared, mountPath: /shared}]
      command:
        - sh
        - -ec
        - |
          until page=$(wget -qO- http://127.0.0.1:8080 2>/dev/null); do sleep 0.1; done
          echo "the server sent: $page"
          echo 'hello through the volume' > /shared/reply
