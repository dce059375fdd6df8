# The containers share the pod's budget. One that passes its own limit is killed.
# Prints: [report] half a core is 500m
# Prints: hog exited with code 137 (OOMKilled)
# Exits: 137
apiVersion: v1
kind: Pod
metadata: {name: resources}
spec:
  restartPolicy: Never
  resources:
    limits: {cpu: 1, memory: 128Mi}
  containers:
    - name: report
      image: busybox:1.36
      command: [echo, "half a core is $(CPU)m"]
      resources: {requests: {cpu: 0.25}, limits: {cpu: 0.5}}
      env:
        - name: CPU
          valueFrom: {resourceFieldRef: {resource: limits.cpu, divisor: 1m}}
    - name: hog
      image: busybox:1.36
      command: [dd, if=/dev/zero, of=/dev/null, bs=100M, count=1]
      resources: {limits: {memory: 32Mi}}
