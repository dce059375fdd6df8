# A container that fails is restarted at once the first time, and later after a growing delay.
# Prints: [app] first try
# Prints: [app] second try
apiVersion: v1
kind: Pod
metadata: {name: restarts}
spec:
  restartPolicy: OnFailure
  volumes: [{name: state, emptyDir: {}}]
  containers:
    - name: app
      image: busybox:1.36
      volumeMounts: [{name: state, mountPath: /state}]
      command:
        - sh
        - -c
        - |
          if mkdir /state/tried 2>/dev/null; then
            echo "first try" | tee /dev/termination-log
            exit 1
          fi
          echo "second try"
