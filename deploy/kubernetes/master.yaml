apiVersion: v1
kind: Service
metadata:
  name: asyncluster-master
spec:
  selector:
    app.kubernetes.io/name: asyncluster
    app.kubernetes.io/component: master
  ports:
    - {name: master, port: 8010, targetPort: master}
    - {name: monitor, port: 8011, targetPort: monitor}
---
# A StatefulSet, as it never runs two masters at once.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: asyncluster-master
spec:
  replicas: 1
  serviceName: asyncluster-master
  selector:
    matchLabels:
      app.kubernetes.io/name: asyncluster
      app.kubernetes.io/component: master
  template:
    metadata:
      labels:
        app.kubernetes.io/name: asyncluster
        app.kubernetes.io/component: master
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: master
          image: asyncluster
          command: [asyncluster, master]
          args:
            - --host=0.0.0.0  # --host=:: where pods have IPv6 addresses
            - --port=8010
            - --monitor-port=8011
            - --store=/data/store
            - --keep-cluster  # the next pod takes the running actors over
          env:
            - name: ASYNCLUSTER_TOKEN
              valueFrom:
                secretKeyRef: {name: asyncluster-token, key: token}
          ports:
            - {name: master, containerPort: 8010}
            - {name: monitor, containerPort: 8011}
          startupProbe:
            tcpSocket: {port: master}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            tcpSocket: {port: master}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: monitor}  # with TLS, add `scheme: HTTPS`
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
