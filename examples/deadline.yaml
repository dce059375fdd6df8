# A pod that outlasts its deadline is stopped gracefully, and fails.
# Prints: [app] asked to stop
# Exits: 3
apiVersion: v1
kind: Pod
metadata: {name: deadline}
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 10
  containers:
    - name: app
      image: host
      command: [sh, -c, "trap 'echo asked to stop; exit 3' TERM; sleep 600 & wait"]
