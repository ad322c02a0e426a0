apiVersion: batch/v1
kind: Job
metadata:
  name: asyncluster-example
spec:
  backoffLimit: 2
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels:
        app.kubernetes.io/name: asyncluster  # the NetworkPolicy lets this in
        app.kubernetes.io/component: client
    spec:
      restartPolicy: Never
      shareProcessNamespace: true  # as process 1, Python would ignore SIGTERM
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: script
          image: asyncluster
          command: [python, /opt/examples/add_one.py]
          env:
            - {name: ASYNCLUSTER_ADDRESS, value: "asyncluster-master:8010"}
            - name: ASYNCLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: asyncluster-token, key: token}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
