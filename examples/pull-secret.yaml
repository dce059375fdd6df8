# A login for a private registry. It is sent only to the registry that it names.
# Prints: [app] pulled
apiVersion: v1
kind: Secret
metadata: {name: login}
type: kubernetes.io/dockerconfigjson
stringData:
  .dockerconfigjson: '{"auths": {"registry.example.com": {"username": "user", "password": "change-me"}}}'
---
apiVersion: v1
kind: Pod
metadata: {name: private}
spec:
  restartPolicy: Never
  imagePullSecrets: [{name: login}]
  containers:
    - name: app
      image: busybox:1.36 # yours would be registry.example.com/team/app:1
      imagePullPolicy: Always
      command: [echo, pulled]
