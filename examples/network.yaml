# One pod offers a port on the host; another, on the host's own network, calls it there.
# Prints: [server/app] search default.svc.cluster.local svc.cluster.local cluster.local example.org
# Prints: [server/app] 192.0.2.7 printer
# Prints: [caller/app] hello from server
apiVersion: v1
kind: Pod
metadata: {name: server}
spec:
  restartPolicy: Never
  dnsConfig: {searches: [example.org], options: [{name: ndots, value: "2"}]}
  hostAliases: [{ip: 192.0.2.7, hostnames: [printer]}]
  containers:
    - name: app
      image: busybox:1.36
      ports: [{containerPort: 80, hostPort: 18080, hostIP: 127.0.0.1}]
      command:
        - sh
        - -c
        - |
          grep search /etc/resolv.conf
          echo $(grep printer /etc/hosts)
          nc -l -p 80 -e echo hello from $HOSTNAME
---
apiVersion: v1
kind: Pod
metadata: {name: caller}
spec:
  restartPolicy: Never
  hostNetwork: true
  containers:
    - name: app
      image: host
      command: [bash, -c, "until cat < /dev/tcp/127.0.0.1/18080; do sleep 0.1; done 2>/dev/null"]
