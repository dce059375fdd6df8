# Files from a ConfigMap, a Secret, the pod's own metadata, an image, and the host.
# Prints: [app] colour=green
# Prints: [app] password has mode 440 and group 2000
# Prints: [app] tier="demo"
# Prints: [app] Welcome to nginx
# Prints: [app] scratch is a tmpfs
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {app.conf: "colour=green\n"}
---
apiVersion: v1
kind: Secret
metadata: {name: login}
stringData: {password: open sesame}
---
apiVersion: v1
kind: Pod
metadata:
  name: volumes
  labels: {tier: demo}
spec:
  restartPolicy: Never
  securityContext: {runAsUser: 1000, fsGroup: 2000}
  volumes:
    - {name: settings, configMap: {name: settings}}
    - {name: scratch, emptyDir: {medium: Memory, sizeLimit: 8Mi}}
    - {name: site, image: {reference: "nginx:1.25"}}
    - {name: release, hostPath: {path: /etc/os-release, type: File}}
    - name: mixed
      projected:
        sources:
          - secret: {name: login, items: [{key: password, path: password, mode: 0400}]}
          - downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}
  containers:
    - name: app
      image: busybox:1.36
      volumeMounts:
        - {name: settings, mountPath: /etc/app.conf, subPath: app.conf}
        - {name: mixed, mountPath: /mixed}
        - {name: scratch, mountPath: /scratch}
        - {name: site, mountPath: /site, subPath: usr/share/nginx/html}
        - {name: release, mountPath: /host-release, readOnly: true}
      command:
        - sh
        - -ec
        - |
          cat /etc/app.conf
          stat -L -c 'password has mode %a and group %g' /mixed/password
          cat /mixed/labels; echo
          grep -o 'Welcome to nginx' /site/index.html | head -n 1
          stat -f -c 'scratch is a %T' /scratch
          grep PRETTY_NAME /host-release
