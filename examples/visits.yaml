# A whole application: nginx, a small program that counts visits, and Redis with a claim.
# The parts find each other by Service name. Try `curl http://127.0.0.1:8088`; the count
# goes on where it was after a restart of anything, or everything.
# Prints: Ready to accept connections
# Runs until Ctrl-C.
apiVersion: v1
kind: ConfigMap
metadata: {name: visits}
data:
  nginx.conf: |
    events {}
    http {
      server {
        listen 80;
        location = /ready { return 200; }
        location = / { proxy_pass http://counter/cgi-bin/index.cgi; }
      }
    }
  index.cgi: |
    #!/bin/sh
    count=$(printf 'INCR visits\r\nQUIT\r\n' | nc redis-0.redis 6379 | tr -dc 0-9)
    printf 'Content-Type: text/plain\r\n\r\nvisit %s\n' "$count"
---
apiVersion: v1
kind: Service
metadata: {name: front}
spec:
  type: LoadBalancer
  selector: {app: front}
  ports: [{port: 8088, targetPort: 80}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: front}
spec:
  replicas: 2
  selector: {matchLabels: {app: front}}
  template:
    metadata: {labels: {app: front}}
    spec:
      volumes: [{name: files, configMap: {name: visits}}]
      containers:
        - name: nginx
          image: nginx:1.25
          volumeMounts: [{name: files, mountPath: /etc/nginx/nginx.conf, subPath: nginx.conf}]
          readinessProbe: {httpGet: {port: 80, path: /ready}}
---
apiVersion: v1
kind: Service
metadata: {name: counter}
spec:
  selector: {app: counter}
  ports: [{port: 80}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: counter}
spec:
  selector: {matchLabels: {app: counter}}
  template:
    metadata: {labels: {app: counter}}
    spec:
      terminationGracePeriodSeconds: 1
      volumes: [{name: files, configMap: {name: visits, defaultMode: 0755}}]
      containers:
        - name: httpd
          image: busybox:1.36
          command: [httpd, -f, -h, /www]
          volumeMounts: [{name: files, mountPath: /www/cgi-bin}]
          readinessProbe: {tcpSocket: {port: 80}}
---
apiVersion: v1
kind: Service
metadata: {name: redis}
spec:
  clusterIP: None
  selector: {app: redis}
  ports: [{port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: redis}
spec:
  serviceName: redis
  selector: {matchLabels: {app: redis}}
  template:
    metadata: {labels: {app: redis}}
    spec:
      containers:
        - name: redis
          image: redis:7
          args: [redis-server, --dir, /data, --appendonly, "yes", --appendfsync, always, --protected-mode, "no"]
          volumeMounts: [{name: data, mountPath: /data}]
          readinessProbe: {exec: {command: [redis-cli, ping]}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 100Mi}}
