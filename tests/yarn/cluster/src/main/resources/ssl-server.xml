<configuration>
  <property name="ssl.server.keystore.location" value="${user.dir}/keystore.p12"/>
  <property name="ssl.server.keystore.type" value="pkcs12"/>
  <property name="ssl.server.keystore.password" value="only-for-tests"/>
</configuration>
