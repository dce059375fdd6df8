# Variables from a ConfigMap, a Secret and the pod itself, and $(NAME) in arguments.
# Prints: [app] green environment in default, token s3cret, $(UNKNOWN)
apiVersion: v1
kind: ConfigMap
metadata: {name: looks}
data: {COLOUR: green}
---
apiVersion: v1
kind: Secret
metadata: {name: access}
data: {token: czNjcmV0}
---
apiVersion: v1
kind: Pod
metadata: {name: environment}
spec:
  restartPolicy: Never
  containers:
    - name: app
      image: busybox:1.36
      imagePullPolicy: IfNotPresent
      envFrom: [{prefix: APP_, configMapRef: {name: looks}}]
      env:
        - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: SPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
        - {name: TOKEN, valueFrom: {secretKeyRef: {name: access, key: token}}}
        - {name: WHO, value: "$(APP_COLOUR) $(POD) in $(SPACE)"}
      command: [echo]
      args: ["$(WHO), token $(TOKEN), $(UNKNOWN)"]
