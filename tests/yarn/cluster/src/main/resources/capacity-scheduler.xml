<configuration>
  <property name="yarn.scheduler.capacity.maximum-am-resource-percent" value="1"/>
  <property name="yarn.scheduler.capacity.root.queues" value="default,gold"/>
  <property name="yarn.scheduler.capacity.root.default.capacity" value="50"/>
  <property name="yarn.scheduler.capacity.root.default.user-limit-factor" value="10"/>
  <property name="yarn.scheduler.capacity.root.gold.capacity" value="50"/>
  <property name="yarn.scheduler.capacity.root.gold.user-limit-factor" value="10"/>
</configuration>
