# A claim is a folder that outlives its pods: each `hull run` of this file counts one higher.
# Prints: [app] run number 1
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: tally}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Mi}}
---
apiVersion: v1
kind: Pod
metadata: {name: claim}
spec:
  restartPolicy: Never
  volumes: [{name: data, persistentVolumeClaim: {claimName: tally}}]
  containers:
    - name: app
      image: host
      command: [sh, -c, "echo >> /data/runs; echo run number $(wc -l < /data/runs)"]
      volumeMounts: [{name: data, mountPath: /data}]
